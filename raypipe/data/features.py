from raypipe.data.records import ClassValue as ClassValue  # SHIM
