{{- if .Values.ingress.enabled }}
{{- $urls := dict "server" (include "mapmill.publicUrl" .) }}
{{- if .Values.trial.storage.enabled }}
  {{- $_ := set $urls "storage" .Values.storage.publicUrl }}
{{- end }}
{{- if .Values.trial.keycloak.enabled }}
  {{- $_ := set $urls "keycloak" (include "mapmill.keycloakUrl" .) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "mapmill.labels" (list . "server") | nindent 4 }}
  {{- with .Values.ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - secretName: {{ . }}
      hosts:
        {{- range $urls }}
        - {{ (urlParse .).hostname | quote }}
        {{- end }}
  {{- end }}
  rules:
    {{- range $component, $url := $urls }}
    - host: {{ (urlParse $url).hostname | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $.Release.Name }}-{{ $component }}
                port: {name: http}
    {{- end }}
{{- end }}
