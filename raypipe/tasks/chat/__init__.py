"""From a row that holds a chat to tokens, of which only the answers are labelled.

1. `layouts` turns a row of any layout into a `Conversation`, with `messages` reading its cells.
2. `template` renders it with the model's chat template, in the dialect that the template reads.
3. `pieces` finds where each text of the conversation has gone, and `guard` refuses or counts what is missing.
4. `answers` finds what the model would have generated, through the token that stops it (`stops`).
5. `encoding` tokenizes the text and labels those spans.

A whole chat is rendered a fixed number of times, however many turns it has. `plain_text` tokenizes the rows that don't
go through the template, and `dialogues` chooses between the two for a task.
"""
