# Training on two nodes, with `exec` alone: no list of needs, no token, and no server.
# The image has PyTorch, collsynth-agent and train.py.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  replicatedJobs:
    - name: node
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: train
                  image: your-training-image
                  command: [collsynth-agent, exec, --]
                  args:
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=8
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=train-node-0-0.train
                    - train.py
                  env:
                    - name: COLLSYNTH_JOB_ID
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-name']
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - name: agent
                      mountPath: /run/collsynth
                      readOnly: true
                    - name: shm
                      mountPath: /dev/shm
              volumes:
                # It is empty on a node without an agent.
                - name: agent
                  hostPath:
                    path: /run/collsynth
                    type: DirectoryOrCreate
                # A container's own 64 MiB are too little for NCCL.
                - name: shm
                  emptyDir:
                    medium: Memory
