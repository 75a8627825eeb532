# The trainer as a Job, beside role.yaml. Set its image, and the claim that holds job.yaml, the tasks and the runs.
# If its node goes, the next pod resumes the run.
apiVersion: batch/v1
kind: Job
metadata: {name: longrein-train}
spec:
  backoffLimit: 0
  podReplacementPolicy: Failed  # Never two trainers on one run folder.
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
  template:
    spec:
      serviceAccountName: longrein
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # the time to save a checkpoint
      containers:
        - name: trainer
          image: registry.example.org/team/longrein  # from deploy/trainer/Dockerfile
          args: [train, job.yaml, out=runs/job, sandbox.kind=kubernetes]
          env:
            - {name: REGISTRY_AUTH_FILE, value: /registry/.dockerconfigjson}
          securityContext: {allowPrivilegeEscalation: false, seccompProfile: {type: RuntimeDefault}}
          resources:
            requests: {cpu: 8, memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: job, mountPath: /job}
            - {name: registry, mountPath: /registry, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: job, persistentVolumeClaim: {claimName: longrein}}
        - {name: registry, secret: {secretName: longrein-registry, optional: true}}  # of the type docker-registry
        - {name: shared-memory, emptyDir: {medium: Memory}}
