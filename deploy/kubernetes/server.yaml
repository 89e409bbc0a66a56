# One server on the CPU. docs/deployment.md says what to change.

apiVersion: v1
kind: Service
metadata:
  name: llm-server
spec:
  selector: { app: llm-server }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-server
spec:
  replicas: 1
  selector:
    matchLabels: { app: llm-server }
  template:
    metadata:
      labels: { app: llm-server }
    spec:
      # The pause before SIGTERM, then --shutdown-timeout, and time to exit.
      terminationGracePeriodSeconds: 50
      # Otherwise a Service named vllm would set VLLM_PORT, which vLLM reads as a setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: vllm-backend-plugin:cpu
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=30
          env:
            # The ranks' own ports have no authentication, so they stay on loopback.
            - { name: VLLM_HOST_IP, value: 127.0.0.1 }
          ports:
            - { name: http, containerPort: 8000 }
          # The Service goes on sending requests for a moment after a pod is told to stop.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          # The port opens once the model is downloaded and loaded, which may take 20 minutes.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # The threads and the KV cache are sized from these limits.
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { cpu: "4", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        # With several ranks, vLLM's message queues outgrow the default of 64 MiB.
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
