# A trainer on two pods, and generators that pull from it. Each pod stands for a node, and torchrun
# starts one rank for each of its GPUs, since only ranks in one pod can share memory.
#
#   python make_image.py image.tar --tag REGISTRY/shardwire:1 ../../examples/separate_jobs.py
#   openssl rand -hex 32 | kubectl create secret generic shardwire --from-file=token=/dev/stdin
#   kubectl apply -f kubernetes-weight-sync.yaml
#
# Push the image and name it below. Then fit the limits to your cluster:
#
# - `rdma/hca` stands for the name that its RDMA device plugin uses, which `kubectl describe node`
#   shows. Without that line, tensors go between pods by TCP.
# - RoCE needs an address on the NIC, from a second network or from `hostNetwork: true` with
#   `dnsPolicy: ClusterFirstWithHostNet`.
# - RDMA pins memory, so set `LimitMEMLOCK=infinity` in containerd's service. The capability IPC_LOCK
#   does the same only for root, and the baseline Pod Security Standard refuses it.
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  # Change these two and --nnodes together.
  completions: 2
  parallelism: 2
  # Its ranks meet once, so a pod that came again could not join.
  backoffLimit: 0
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      # Or a Service named shardwire would set variables that look like Shardwire's settings.
      enableServiceLinks: false
      # Or the program would be process 1, which ignores SIGTERM unless it has a handler.
      shareProcessNamespace: true
      containers:
        - name: ranks
          image: shardwire:local
          command: [python, -m, torch.distributed.run]
          args:
            - --nnodes=2
            - --nproc-per-node=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=trainer-0.trainer
            - --master-port=29500
            - separate_jobs.py
            - --steps=3600
            - trainer
          env:
            # Tells this job's weights from those of an earlier job of the same name.
            - name: SHARDWIRE_JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: SHARDWIRE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: shardwire
                  key: token
          # With limits alone, the requests equal them, and the pod is the last to be evicted.
          resources:
            limits:
              cpu: 8
              memory: 32Gi
              nvidia.com/gpu: 2
              rdma/hca: 1
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        # For NCCL and data loaders, which need more than a container's 64 MiB.
        - name: shm
          emptyDir:
            medium: Memory
---
apiVersion: batch/v1
kind: Job
metadata:
  name: generator
spec:
  completionMode: Indexed
  # Each pod is one replica of the model. Change these two together.
  completions: 1
  parallelism: 1
  # A generator needs nothing of its earlier life, so one that has failed or was deleted is replaced.
  backoffLimit: 1000
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      shareProcessNamespace: true
      containers:
        - name: ranks
          image: shardwire:local
          command: [python, -m, torch.distributed.run]
          args:
            - --standalone
            - --nproc-per-node=2
            - separate_jobs.py
            - generator
            - trainer-0.trainer:29500
          env:
            - name: SHARDWIRE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: shardwire
                  key: token
          resources:
            limits:
              cpu: 8
              memory: 32Gi
              nvidia.com/gpu: 2
              rdma/hca: 1
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
