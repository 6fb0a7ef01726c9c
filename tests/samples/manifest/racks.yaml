node-1: &first
  instance_info: {image_source: "file:///images/a.raw", root_gb: 9}
  config_drive:
    meta_data: {hostname: db-1, asset_tag: "00123"}
    user_data: |
      #cloud-config
      packages: [nginx]
node-2:
  <<: *first
  config_drive: {meta_data: {hostname: db-2}}
