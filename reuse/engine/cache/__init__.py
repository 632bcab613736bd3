"""The store as a method sees it. cache.py is the interface, and the other files are its parts."""
