{{- $labels := include "mapmill.labels" (list . "server") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  # A new server is not ready until the old one has gone, so a rolling update would never end.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        mapmill/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ .Release.Name }}-server
      {{- include "mapmill.podSecurity" 10001 | nindent 6 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.server.podSpec }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: server
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [mr, server]
          envFrom:
            - configMapRef: {name: {{ .Release.Name }}-settings}
          env:
            {{- if .Values.trial.postgres.enabled }}
            {{- include "mapmill.secretVariable" (list . "PGPASSWORD" "postgres-password") | nindent 12 }}
            {{- else }}
            {{- include "mapmill.secretVariable" (list . "MAPMILL_DATABASE_URL" "database-url") | nindent 12 }}
            {{- end }}
            {{- if not (or .Values.oidc.issuer .Values.trial.keycloak.enabled) }}
            {{- include "mapmill.secretVariable" (list . "MAPMILL_TOKEN" "token") | nindent 12 }}
            {{- end }}
            {{- include "mapmill.secretVariable" (list . "AWS_ACCESS_KEY_ID" "s3-access-key" true) | nindent 12 }}
            {{- include "mapmill.secretVariable" (list . "AWS_SECRET_ACCESS_KEY" "s3-secret-key" true) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8470}
            - {name: workers, containerPort: 8471}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 10
          resources: {{- toYaml .Values.server.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: pod, mountPath: /etc/mapmill, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {}
        - name: pod
          configMap: {name: {{ .Release.Name }}-pod}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8470, targetPort: http}
    - {name: workers, port: 8471, targetPort: workers}
