# Four pods that join one mesh, with one rank in each. Pods cannot use shared memory with each
# other, even on one node. To run several ranks on a node, see kubernetes-weight-sync.yaml, which
# also requests GPUs and RDMA.
#
#   python make_image.py image.tar --tag REGISTRY/shardwire:1   # push it, and name it below
#   openssl rand -hex 32 | kubectl create secret generic shardwire --from-file=token=/dev/stdin
#   kubectl apply -f kubernetes.yaml
#
# To change the number of ranks, change completions, parallelism and SHARDWIRE_MESH together.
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
  # The ranks meet only once, at the start, so a replacement pod could not join.
  backoffLimit: 0
  template:
    spec:
      subdomain: mesh
      restartPolicy: Never
      # Otherwise a Service named shardwire would set variables that look like Shardwire's settings.
      enableServiceLinks: false
      # Otherwise the rank would be process 1, which ignores SIGTERM unless it has a handler.
      shareProcessNamespace: true
      containers:
        - name: rank
          # The image's program must call serve_mesh or join_mesh. The default one,
          # `python -m shardwire.rank`, does.
          image: shardwire:local
          env:
            - name: SHARDWIRE_MESH
              value: pods=4
            - name: SHARDWIRE_RENDEZVOUS
              value: mesh-0.mesh:29400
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
              cpu: 2
              memory: 4Gi
