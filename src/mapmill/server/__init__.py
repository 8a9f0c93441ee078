"""`mr server`: users, files, a job queue, the HTTP API and the web console.

The server never imports, unpacks or unpickles a job.
"""
