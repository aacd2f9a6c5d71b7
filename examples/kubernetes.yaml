# Four ranks, one in each pod, with no operator. Build an image that has distopt and train.py, and:
#
#   kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives each pod a name of its own
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0 # a pod that starts again cannot join the others
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: rank
          image: your-image
          command: [python, train.py]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "4"
            - name: MASTER_ADDR
              value: train-0.train
            - name: MASTER_PORT
              value: "29500"
            - name: DISTOPT_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
