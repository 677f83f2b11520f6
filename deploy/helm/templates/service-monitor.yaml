{{- if (.Values.serviceMonitor).enabled }}
{{- $labels := include "collsynth.labels" (list .Release.Name "server") }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ merge (fromYaml $labels) (.Values.serviceMonitor.labels | default dict) | toJson }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  endpoints:
    - port: api
      scheme: https
      authorization:
        credentials: {name: {{ .Values.secrets.tokens | quote }}, key: agent-token}
      tlsConfig:
        # Prometheus calls each pod by its address, which the certificate does not name.
        serverName: {{ .Release.Name }}.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: {{ .Values.secrets.tls | quote }}, key: ca.crt}
{{- end }}
