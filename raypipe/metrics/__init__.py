"""The standard evaluation metrics, as functions from predictions and references to percentages.

`labels.py` scores classes and numbers, `answers.py` scores answers to questions, and `texts.py` scores generated text.
"""
