# A trainer on two pods, and generators that pull its weights. Give each pod a whole node's GPUs,
# because only ranks in the same pod can share memory. torchrun starts one rank for each GPU.
#
#   python make_image.py image.tar --tag REGISTRY/shardwire:1 ../../examples/separate_jobs.py
#   openssl rand -hex 32 | kubectl create secret generic shardwire --from-file=token=/dev/stdin
#   kubectl apply -f kubernetes-weight-sync.yaml
#
# Before you apply this file, push the image and put its name in both `image` fields. Then adapt the
# resource limits to your cluster:
#
# - Replace `rdma/hca` with the resource name of your RDMA device plugin, which
#   `kubectl describe node` shows. If you remove that line, tensors go between pods over TCP.
# - For RoCE (RDMA over Ethernet), the pod needs an IP address on the NIC. Attach a second network,
#   or use `hostNetwork: true` with `dnsPolicy: ClusterFirstWithHostNet`.
# - RDMA pins memory, so set `LimitMEMLOCK=infinity` in containerd's systemd unit. The capability
#   IPC_LOCK helps only a root user, and the baseline Pod Security Standard forbids it.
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
  # The trainer's ranks meet only once, at the start, so a replacement pod could not join.
  backoffLimit: 0
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      # Otherwise a Service named shardwire would set variables that look like Shardwire's settings.
      enableServiceLinks: false
      # Otherwise the program would be process 1, which ignores SIGTERM unless it has a handler.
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
            # Lets Shardwire tell this Job's weights from those of an earlier Job of the same name.
            - name: SHARDWIRE_JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: SHARDWIRE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: shardwire
                  key: token
          # Requests default to these limits, which makes the pod one of the last to be evicted.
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
        # For NCCL and data loaders, which need more than a container's default of 64 MiB.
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
  # A new generator simply pulls the latest weights, so a failed or deleted pod is replaced.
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
