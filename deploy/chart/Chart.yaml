apiVersion: v2
name: mapmill
description: A Mapmill server that runs its workers as Kubernetes Jobs
type: application
version: 0.1.0
