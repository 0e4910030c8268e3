# Three pods, each an agent with one worker for each of its GPUs. Before applying it:
#
#   kubectl create secret generic ripstop --from-literal=token=$(openssl rand -hex 32)
#
# The claim must be shared (ReadWriteMany). Through it, a replaced pod finds the job again.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 100
  # Pod 0 can resume from the folder, so its success is the job's, even if another pod came too late.
  successPolicy:
    rules:
      - succeededIndexes: "0"
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120 # For the step in flight, and a checkpoint.
      containers:
        - name: agent
          image: ripstop-example
          command: [sh, -c]
          args:
            - |
              if [ "$JOB_COMPLETION_INDEX" = 0 ]; then
                where="--listen :7000"
              else
                where="--join train-0.train:7000 --join-timeout 300"
              fi
              exec ripstop run $where --dir /work/run /examples/fashion_mnist.py
          env:
            - name: RIPSTOP_TOKEN
              valueFrom:
                secretKeyRef: { name: ripstop, key: token }
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - { name: work, mountPath: /work }
      volumes:
        - name: work
          persistentVolumeClaim:
            claimName: train
