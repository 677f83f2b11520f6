{{/* Takes the release's name and a component. */}}
{{- define "collsynth.labels" -}}
app.kubernetes.io/name: collsynth
app.kubernetes.io/instance: {{ index . 0 | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* A number in a values file arrives as a float, which has lost digits unless it is whole and short. */}}
{{- define "collsynth.tag" -}}
{{- $tag := .Values.images.tag | default .Chart.AppVersion }}
{{- if not (kindIs "float64" $tag) }}
{{- $tag }}
{{- else if and (eq $tag (floor $tag)) (lt $tag 1e15) }}
{{- int64 $tag }}
{{- else }}
{{- fail "put images.tag in quotes: as a number, 1.10 would be 1.1" }}
{{- end }}
{{- end }}

{{/* Takes a list from the values, and continues a list of the chart's. */}}
{{- define "collsynth.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "collsynth.pod" -}}
automountServiceAccountToken: false
# A service named collsynth would otherwise set variables that start with COLLSYNTH_.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
{{- end }}

{{/* What the containers of servers and workers have in common. It ends in the list of variables. */}}
{{- define "collsynth.service" -}}
image: "{{ .Values.images.service }}:{{ include "collsynth.tag" . }}"
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
env:
  - name: COLLSYNTH_DATABASE_URL
    valueFrom:
      secretKeyRef: {name: {{ .Values.secrets.database | quote }}, key: url}
  - name: OTEL_EXPORTER_OTLP_ENDPOINT
    value: {{ .Values.otlpEndpoint | quote }}
{{- end }}
