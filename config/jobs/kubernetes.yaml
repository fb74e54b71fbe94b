# Four pods that join one mesh, with one rank in each. Pods never share memory, even on one node, so
# for several ranks on a node see kubernetes-weight-sync.yaml, which also asks for GPUs and RDMA.
#
#   python make_image.py image.tar --tag REGISTRY/shardwire:1   # push it, and name it below
#   openssl rand -hex 32 | kubectl create secret generic shardwire --from-file=token=/dev/stdin
#   kubectl apply -f kubernetes.yaml
#
# To change the size, change completions, parallelism and SHARDWIRE_MESH together.
apiVersion: v1
kind: Service
metadata:
  name: mesh
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: mesh
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mesh
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # The ranks meet once, so a pod that came again could not join.
  backoffLimit: 0
  template:
    spec:
      subdomain: mesh
      restartPolicy: Never
      # Or a Service named shardwire would set variables that look like Shardwire's settings.
      enableServiceLinks: false
      # Or the rank would be process 1, which ignores SIGTERM unless it has a handler.
      shareProcessNamespace: true
      containers:
        - name: rank
          # Its program calls serve_mesh or join_mesh, as `python -m shardwire.rank` does.
          image: shardwire:local
          env:
            - name: SHARDWIRE_MESH
              value: pods=4
            - name: SHARDWIRE_RENDEZVOUS
              value: mesh-0.mesh:29400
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
              cpu: 2
              memory: 4Gi
