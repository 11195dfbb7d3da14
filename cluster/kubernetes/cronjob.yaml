# Every night: label the data with the last model, then refit from it (workflows/refresh.sh).
# Set the image and the volume claim, put job.toml on the volume, and `kubectl apply -f` this file.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dkm-refresh
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 6 # a retry resumes from the checkpoint
      podFailurePolicy: # but cannot mend bad input
        rules:
          - action: FailJob
            onExitCodes: { operator: In, values: [2] }
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: refresh
              image: registry.example.com/dkm:0.1.0
              args: [dkm-refresh, /data/job.toml, /data/history, $(RUN)]
              env:
                # A Job's name ends with its scheduled time, and stays the same for its retries.
                - name: RUN
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
              resources: # dkm takes its memory budget from the limit
                requests: { cpu: "4", memory: 16Gi }
                limits: { cpu: "4", memory: 16Gi }
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: data, mountPath: /data }
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: dkm-data }
