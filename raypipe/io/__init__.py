"""File access for a run that lives in a local folder or in an object store.

Read `storage.py` first: it turns a name into a `Location`, which has the methods of `pathlib.Path` wherever it points.
The other files add atomic writes, locks, the cache, digests, and readers and writers of text and of tensors.
`cache_contents.py` lists the folders of the cache.
"""
