"""The standard evaluation metrics, as functions from predictions and references to percentages.

`labels.py` scores classes and numbers, `entities.py` tagged words, `answers.py` answers to questions, and `texts.py`
generated text.
"""
