{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- /* Private, shared and link-local ranges, and the one metadata address that looks public. */}}
{{- $inner := dict
  "0.0.0.0/0" (list "10.0.0.0/8" "100.64.0.0/10" "168.63.129.16/32" "169.254.0.0/16" "172.16.0.0/12" "192.168.0.0/16")
  "::/0" (list "fc00::/7" "fe80::/10")
}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-workers
  namespace: {{ include "mapmill.workerNamespace" . }}
  labels: {{- include "mapmill.labels" (list . "worker") | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: mapmill
      app.kubernetes.io/component: worker
  policyTypes: [Ingress, Egress]
  egress:
    - to: {{- include "mapmill.peer" (list . "server") | nindent 8 }}
      ports: [{port: 8471}]
    {{- with $policy.dns }}
    - to: {{- toYaml . | nindent 8 }}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- end }}
    {{- $outside := list $policy.packageIndex }}
    {{- if .Values.trial.storage.enabled }}
    - to: {{- include "mapmill.peer" (list . "storage") | nindent 8 }}
      ports: [{port: 9000}]
    {{- else }}
    {{- $outside = append $outside $policy.storage }}
    {{- end }}
    {{- range $outside }}
    {{- /* To Kubernetes, a rule with an empty list allows everything. */}}
    {{- if and .cidrs .ports }}
    - to:
        {{- range .cidrs }}
        - ipBlock:
            cidr: {{ quote . }}
            {{- with get $inner . }}
            except: {{ toJson . }}
            {{- end }}
        {{- end }}
      ports:
        {{- range .ports }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
    {{- end }}
    {{- with $policy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- if .Values.trial.postgres.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-postgres
  labels: {{- include "mapmill.labels" (list . "postgres") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "mapmill.labels" (list . "postgres") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- include "mapmill.peer" (list . "server") | nindent 8 }}
      ports: [{port: 5432}]
{{- end }}
{{- end }}
