# One fit on its own Dask cluster, which the Dask operator starts and then removes.
# Set the image and the volume claim, put job.toml on the volume, and `kubectl apply -f` this file.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dkm
spec:
  job:
    spec:
      restartPolicy: Never # the operator frees the workers only once this pod has ended
      automountServiceAccountToken: false
      securityContext: &unprivileged-pod
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: job
          image: &image registry.example.com/dkm:0.1.0
          args:
            - bash
            - -c
            - |
              # A retry resumes from the checkpoint, but cannot mend bad input (exit code 2).
              trap 'exit 75' TERM
              for pause in 10 20 40 80 160 0; do
                dkm fit --config /data/job.toml --scheduler "$DASK_SCHEDULER_ADDRESS"
                status=$?
                if ((status == 0 || status == 2)); then break; fi
                sleep "$pause"
              done
              exit "$status"
          resources: &small
            requests: { cpu: "1", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: &mounts
            - { name: data, mountPath: /data }
      volumes: &volumes
        - name: data
          persistentVolumeClaim: { claimName: dkm-data } # must be ReadWriteMany
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *unprivileged-pod
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - $(DASK_SCHEDULER_ADDRESS)
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=4
                - --memory-limit=16GiB
                - --no-dashboard
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { cpu: "4", memory: 16Gi }
              securityContext: *unprivileged
              volumeMounts: *mounts
          volumes: *volumes
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *unprivileged-pod
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --no-dashboard]
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
                - { name: http-dashboard, containerPort: 8787, protocol: TCP }
              readinessProbe:
                httpGet: { port: http-dashboard, path: /health }
              resources: *small
              securityContext: *unprivileged
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: dkm
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
            - { name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard }
---
# The operator connects its pods without TLS, and whoever reaches a scheduler can run code on it.
# Admit only this job's pods and the operator. The cluster's network plugin must enforce policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dkm
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: dkm }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { dask.org/cluster-name: dkm }
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator }
