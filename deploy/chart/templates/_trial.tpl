{{/* What is particular to each trial part's container. */}}

{{- define "mapmill.trial.postgres" -}}
env:
  - {name: POSTGRES_USER, value: mapmill}
  - {name: PGDATA, value: /data/postgres}
  {{- include "mapmill.secretVariable" (list . "POSTGRES_PASSWORD" "postgres-password") | nindent 2 }}
readinessProbe:
  exec:
    command: [pg_isready, --host=127.0.0.1, --username=mapmill]
  timeoutSeconds: 5
volumeMounts: [{name: data, mountPath: /data}]
{{- end }}

{{- define "mapmill.trial.storage" -}}
command: [sh, -c, mkdir -p /data/mapmill && exec minio server /data]
env:
  - {name: HOME, value: /tmp}
  - {name: MINIO_UPDATE, value: "off"}
  {{- include "mapmill.secretVariable" (list . "MINIO_ROOT_USER" "s3-access-key") | nindent 2 }}
  {{- include "mapmill.secretVariable" (list . "MINIO_ROOT_PASSWORD" "s3-secret-key") | nindent 2 }}
readinessProbe:
  httpGet: {path: /minio/health/ready, port: 9000}
volumeMounts: [{name: data, mountPath: /data}]
{{- end }}

{{- define "mapmill.trial.keycloak" -}}
args: [start-dev, --import-realm]
env:
  - {name: KC_HOSTNAME, value: {{ include "mapmill.keycloakUrl" . | quote }}}
  - {name: KC_PROXY_HEADERS, value: xforwarded}
  - {name: MAPMILL_PUBLIC_URL, value: {{ include "mapmill.publicUrl" . | quote }}}
  - {name: KC_BOOTSTRAP_ADMIN_USERNAME, value: admin}
  {{- include "mapmill.secretVariable" (list . "KC_BOOTSTRAP_ADMIN_PASSWORD" "keycloak-password") | nindent 2 }}
readinessProbe:
  httpGet: {path: /realms/mapmill, port: 8080}
  timeoutSeconds: 5
volumeMounts:
  - {name: data, mountPath: /opt/keycloak/data}
  - {name: realm, mountPath: /opt/keycloak/data/import, readOnly: true}
{{- end }}
