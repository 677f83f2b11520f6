{{- $scales := gt (int .Values.worker.maxReplicas) (int .Values.worker.replicas) }}
{{- $labels := include "collsynth.labels" (list .Release.Name "worker") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $scales }}
  replicas: {{ .Values.worker.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson .Values.worker.podAnnotations }}
    spec:
      {{- include "collsynth.pod" . | nindent 6 }}
      containers:
        - name: worker
          {{- include "collsynth.service" . | nindent 10 }}
            {{- include "collsynth.items" .Values.worker.env | nindent 12 }}
          args:
            - worker
            - --json
            - --listen=0.0.0.0:7471
            {{- range .Values.worker.arguments }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: probes, containerPort: 7471}
          startupProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
          resources: {{ toJson .Values.worker.resources }}
          volumeMounts: {{ toJson .Values.worker.volumeMounts }}
      volumes: {{ toJson .Values.worker.volumes }}
{{- if $scales }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name }}-worker}
  minReplicas: {{ .Values.worker.replicas }}
  maxReplicas: {{ .Values.worker.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 40}
{{- end }}
