"""Users' files on a server: uploads, the file store and its garbage collection."""
