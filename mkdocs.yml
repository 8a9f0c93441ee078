site_name: Mapmill
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Writing jobs: [tutorial.md, recipes.md, jobs.md, slow.md, formats.md, moving.md, debugging.md, cli.md]
  - Running them: [resume.md, s3.md, urls.md, cluster.md, ray.md, server.md, console.md]
  - Operating: [operating.md, kubernetes.md, deployment.md, security.md]
  - Reference: [guarantees.md, performance.md, architecture.md]
