"""Storage on local disks, on S3 and behind signed URLs."""
