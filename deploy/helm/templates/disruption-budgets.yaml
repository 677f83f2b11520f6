{{- if .Values.disruptionBudgets }}
{{- range list "server" "worker" }}
{{- $labels := include "collsynth.labels" (list $.Release.Name .) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  # No pod is ready while the database is down, and that must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- end }}
