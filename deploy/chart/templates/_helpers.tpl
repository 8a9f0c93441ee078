{{/* Takes (list $ COMPONENT). */}}
{{- define "mapmill.labels" -}}
app.kubernetes.io/name: mapmill
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "mapmill.workerNamespace" -}}
{{ .Values.workers.namespace | default .Release.Namespace }}
{{- end }}

{{/* Takes (list $ COMPONENT). A Service's name, as any namespace resolves it. */}}
{{- define "mapmill.host" -}}
{{ (first .).Release.Name }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "mapmill.publicUrl" -}}
{{ required "set publicUrl" .Values.publicUrl | trimSuffix "/" }}
{{- end }}

{{- define "mapmill.keycloakUrl" -}}
{{ required "set trial.keycloak.publicUrl" .Values.trial.keycloak.publicUrl | trimSuffix "/" }}
{{- end }}

{{/* Takes (list $ VARIABLE KEY), and then true if the key may be missing. */}}
{{- define "mapmill.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ required "set secret to the name of a Secret" (first .).Values.secret }}
      key: {{ index . 2 }}
      optional: {{ eq (len .) 4 }}
{{- end }}

{{/* Takes a user ID. */}}
{{- define "mapmill.podSecurity" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  fsGroup: {{ . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "mapmill.peer" -}}
- namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: {{ (first .).Release.Namespace }}
  podSelector:
    matchLabels: {{- include "mapmill.labels" . | nindent 6 }}
{{- end }}
