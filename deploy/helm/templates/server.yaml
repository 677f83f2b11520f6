{{- $labels := include "collsynth.labels" (list .Release.Name "server") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.server.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson .Values.server.podAnnotations }}
    spec:
      {{- include "collsynth.pod" . | nindent 6 }}
      containers:
        - name: server
          {{- include "collsynth.service" . | nindent 10 }}
            {{- include "collsynth.items" .Values.server.env | nindent 12 }}
          args:
            - serve
            - --json
            - --listen=0.0.0.0:7470
            - --workers=0
            - --tokens=/secrets/tokens/tokens
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- range .Values.server.arguments }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson .Values.server.resources }}
          ports:
            - {name: api, containerPort: 7470}
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: HTTPS}
          lifecycle:
            # Calls still come until every node has heard that this pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- include "collsynth.items" .Values.server.volumeMounts | nindent 12 }}
      volumes:
        - name: tokens
          secret: {secretName: {{ .Values.secrets.tokens | quote }}}
        - name: tls
          secret: {secretName: {{ .Values.secrets.tls | quote }}}
        {{- include "collsynth.items" .Values.server.volumes | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson .Values.server.serviceAnnotations }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: api, port: 7470, targetPort: api}
