{{- $labels := include "mapmill.labels" (list . "server") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- $labels | nindent 4 }}
  {{- with .Values.server.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-server
  namespace: {{ include "mapmill.workerNamespace" . }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-server
  namespace: {{ include "mapmill.workerNamespace" . }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-server}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-server, namespace: {{ .Release.Namespace }}}
