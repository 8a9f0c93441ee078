"""Users, files, jobs and the API. It never imports, unpacks or unpickles a job."""
