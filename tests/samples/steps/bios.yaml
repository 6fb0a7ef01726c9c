- interface: bios
  step: apply_configuration
  priority: 150
  args:
    settings: [{name: LogicalProc, value: "Off"}]
