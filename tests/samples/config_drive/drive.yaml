meta_data:
  hostname: "{name}"
  release: 22.04
network_data:
  links:
    - {id: eth0, ethernet_mac_address: 52:54:00:12:34:56, mtu: 9000}
user_data: "#!/bin/sh\necho é"
