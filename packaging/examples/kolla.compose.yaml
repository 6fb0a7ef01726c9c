# pointsman on a kolla host, beside ironic_conductor. /etc/pointsman holds pointsman.toml and
# clouds.yaml, which the user 10213 must be able to read. Run commands with
#     docker exec pointsman pointsman status
services:
  pointsman:
    image: pointsman
    container_name: pointsman
    restart: unless-stopped
    network_mode: host
    read_only: true
    cap_drop: [ALL]
    # This reaps the processes that hooks leave behind.
    init: true
    # Calls under way get this long to end.
    stop_grace_period: 160s
    tmpfs: ["/run/pointsman:uid=10213,mode=0700"]
    volumes:
      - pointsman:/var/lib/pointsman
      - /etc/pointsman:/etc/pointsman:ro
      # For hooks that drain Kubernetes nodes:
      # - /usr/local/bin/kubectl:/usr/local/bin/kubectl:ro
volumes:
  pointsman:
