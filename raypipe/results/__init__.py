"""What a run leaves behind: its folder, its tables, and the result that `raypipe.train` returns."""
