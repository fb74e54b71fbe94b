# Four pods that join one mesh. This manifest has not run on a cluster.
#
#   kubectl create secret generic shardwire --from-file=token=$HOME/.config/shardwire/token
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
      containers:
        - name: rank
          image: your-image # Its program calls serve_mesh or join_mesh.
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
          securityContext:
            capabilities:
              add: [IPC_LOCK] # For verbs, which pins memory.
