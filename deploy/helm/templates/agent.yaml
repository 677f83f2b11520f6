{{- if .Values.agent.enabled }}
{{- $labels := include "collsynth.labels" (list .Release.Name "agent") }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-agent
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson .Values.agent.podAnnotations }}
    spec:
      {{- include "collsynth.pod" . | nindent 6 }}
      hostPID: {{ toJson .Values.agent.hostPID }}
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      containers:
        - name: agent
          image: "{{ .Values.images.agent }}:{{ include "collsynth.tag" . }}"
          args:
            - serve
            - --json
            - --server=https://{{ .Release.Name }}.{{ .Release.Namespace }}.svc:7470
            - --token-file=/secrets/agent-token
            - --ca-file=/secrets/ca.crt
            - --stage-dir=/stage
            {{- range .Values.agent.arguments }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson .Values.agent.resources }}
          env:
            - name: COLLSYNTH_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- include "collsynth.items" .Values.agent.env | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: stage, mountPath: /stage}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- include "collsynth.items" .Values.agent.volumeMounts | nindent 12 }}
      volumes:
        - name: stage
          hostPath: {path: {{ .Values.agent.stageDir | quote }}, type: DirectoryOrCreate}
        # Neither the other tokens nor the server's key reach the nodes.
        - name: secrets
          projected:
            sources:
              - secret:
                  name: {{ .Values.secrets.tokens | quote }}
                  items: [{key: agent-token, path: agent-token}]
              - secret:
                  name: {{ .Values.secrets.tls | quote }}
                  items: [{key: ca.crt, path: ca.crt}]
        {{- include "collsynth.items" .Values.agent.volumes | nindent 8 }}
{{- end }}
