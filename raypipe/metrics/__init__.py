"""The scores that the field reports, as percentages, from predictions and their references."""
