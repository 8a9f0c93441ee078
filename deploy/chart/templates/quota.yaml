{{- if .Values.quota.enabled }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ .Release.Name }}-workers
  namespace: {{ include "mapmill.workerNamespace" . }}
  labels: {{- include "mapmill.labels" (list . "worker") | nindent 4 }}
spec:
  hard: {{- toYaml .Values.quota.hard | nindent 4 }}
{{- end }}
