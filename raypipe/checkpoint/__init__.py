"""Saving, restoring and exporting.

manager.py is the driver's side of a checkpoint, and the file to read first. shards.py is what each stage writes and
reads, store.py the folders and their manifests, and export.py the Hugging Face folder at the end of a run.
"""
