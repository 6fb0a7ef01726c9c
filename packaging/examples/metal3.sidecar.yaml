# pointsman as a sidecar of Metal3's Ironic. This is a patch for its Deployment:
#     kubectl patch deployment ironic --patch-file metal3.sidecar.yaml
#     kubectl exec deployment/ironic -c pointsman -- pointsman triage
# Create these first: the Secret `pointsman`, with pointsman.toml, the CA of Ironic's certificate, and
# a clouds.yaml that has its HTTP basic login; and the PersistentVolumeClaim `pointsman`.
# Metal3's operator undoes a change that is not in a BareMetalHost, so detach a host before you change it.
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 160
      securityContext:
        fsGroup: 10213
      initContainers:
        # Brings kubectl for hooks. Any image that has it and `cp` will do.
        - name: pointsman-kubectl
          image: YOUR-KUBECTL-IMAGE
          command: [cp, /usr/local/bin/kubectl, /tools/]
          volumeMounts:
            - {name: pointsman-tools, mountPath: /tools}
      containers:
        - name: pointsman
          image: YOUR-REGISTRY/pointsman
          securityContext:
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          livenessProbe:
            exec: {command: [pointsman, status]}
            periodSeconds: 30
            timeoutSeconds: 15
          volumeMounts:
            - {name: pointsman-config, mountPath: /etc/pointsman, readOnly: true}
            - {name: pointsman-state, mountPath: /var/lib/pointsman}
            - {name: pointsman-socket, mountPath: /run/pointsman}
            - {name: pointsman-tools, mountPath: /usr/local/bin, readOnly: true}
      volumes:
        - {name: pointsman-config, secret: {secretName: pointsman}}
        - {name: pointsman-state, persistentVolumeClaim: {claimName: pointsman}}
        - {name: pointsman-socket, emptyDir: {}}
        - {name: pointsman-tools, emptyDir: {}}
