"""Chats with images, for `task=image_text_to_text`.

1. `rows` takes the images out of a row, and leaves a mark in the text where each belongs. `chat/` then renders and
   labels the chat, with one placeholder token for each image.
2. `inputs` has the model's processor expand the placeholders and prepare the pixels. It keeps what a stage without
   the pixels needs to know.
3. `labels` carries the labels over to the expanded tokens, and `examples` stores the result.

`dummies` makes rows up, for the dry run and the planner.
"""
