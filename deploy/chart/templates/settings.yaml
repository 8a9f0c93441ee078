{{- $workers := .Values.workers }}
{{- $trial := .Values.trial }}
{{- $storage := .Values.storage }}
{{- $env := dict
  "MAPMILL_LISTEN" "0.0.0.0:8470"
  "MAPMILL_WORKER_LISTEN" "0.0.0.0:8471"
  "MAPMILL_WORKER_URL" (printf "http://%s:8471" (include "mapmill.host" (list . "server")))
  "MAPMILL_PUBLIC_URL" .Values.publicUrl
  "MAPMILL_OIDC_ISSUER" .Values.oidc.issuer
  "MAPMILL_STORAGE" $storage.url
  "MAPMILL_STORAGE_PUBLIC_URL" $storage.publicUrl
  "AWS_ENDPOINT_URL" $storage.endpoint
  "AWS_DEFAULT_REGION" $storage.region
  "MAPMILL_POD_IMAGE" (required "set image" .Values.image)
  "MAPMILL_POD_NAMESPACE" (include "mapmill.workerNamespace" .)
  "MAPMILL_POD_PER_TASK" $workers.perTask
  "MAPMILL_MAX_PODS" $workers.maxPods
  "MAPMILL_POD_CPU" $workers.cpu
  "MAPMILL_POD_MEMORY" $workers.memory
  "MAPMILL_POD_SCRATCH" $workers.scratch
  "MAPMILL_POD_WAIT" $workers.waitSeconds
  "MAPMILL_POD_TEMPLATE" "/etc/mapmill/pod.yaml"
  "MAPMILL_ALLOWED_IMAGES" (join "," $workers.allowedImages)
}}
{{- if $trial.postgres.enabled }}
  {{- $_ := printf "postgresql://mapmill@%s/mapmill" (include "mapmill.host" (list . "postgres")) | set $env "MAPMILL_DATABASE_URL" }}
{{- end }}
{{- if $trial.storage.enabled }}
  {{- $_ := set $env "MAPMILL_STORAGE" "s3://mapmill/server" }}
  {{- $_ := printf "http://%s:9000" (include "mapmill.host" (list . "storage")) | set $env "AWS_ENDPOINT_URL" }}
  {{- $_ := required "set storage.publicUrl to where clients reach the trial storage" $storage.publicUrl }}
{{- else }}
  {{- $_ := required "set storage.url, or enable trial.storage" $storage.url }}
{{- end }}
{{- if $trial.keycloak.enabled }}
  {{- $_ := printf "%s/realms/mapmill" (include "mapmill.keycloakUrl" .) | set $env "MAPMILL_OIDC_ISSUER" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
  labels: {{- include "mapmill.labels" (list . "server") | nindent 4 }}
data:
  {{- range $name, $value := mergeOverwrite $env .Values.server.env }}
  {{- if ne (toString $value) "" }}
  {{ $name }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
  {{- end }}
---
{{- $pod := deepCopy $workers.template }}
{{- $containers := $pod.containers | default (list dict) }}
{{- $_ := merge (first $containers) (dict "imagePullPolicy" .Values.imagePullPolicy) }}
{{- $_ := set $pod "containers" $containers }}
{{- $_ := merge $pod (dict "imagePullSecrets" .Values.imagePullSecrets) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-pod
  labels: {{- include "mapmill.labels" (list . "server") | nindent 4 }}
data:
  pod.yaml: {{ toYaml $pod | quote }}
