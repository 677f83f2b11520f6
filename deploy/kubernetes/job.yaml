# Training on two whole nodes, with a job on the server.
# The image has PyTorch, the collsynth wheel, entrypoint.py and train.py.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  # So that the pods of a resumed Job cannot meet those that are still ending.
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: your-training-image
          command: [python, entrypoint.py]
          args:
            - --pods=2
            - --gpus=8
            - --first-pod=train-0.train
            - --need=allreduce:1M..256M
            - --
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - -m
            - collsynth.torch
            - train.py
          env:
            - name: COLLSYNTH_JOB_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: COLLSYNTH_SERVER
              value: https://collsynth.default.svc:7470
            - name: COLLSYNTH_TOKEN_FILE
              value: /collsynth/token
            - name: COLLSYNTH_CA_FILE
              value: /collsynth/ca.crt
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: collsynth
              mountPath: /collsynth
              readOnly: true
            - name: agent
              mountPath: /run/collsynth
              readOnly: true
            - name: shm
              mountPath: /dev/shm
      volumes:
        # A scheduler's token, and the certificate that the server's is signed with.
        - name: collsynth
          secret:
            secretName: collsynth-scheduler
        - name: agent
          hostPath:
            path: /run/collsynth
            type: DirectoryOrCreate
        # A container's own 64 MiB are too little for NCCL.
        - name: shm
          emptyDir:
            medium: Memory
