<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x3" complete_nodeset="0x3" allowed_cpuset="0x3" allowed_nodeset="0x3">
    <object type="Package" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-18]">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[11-17]" pci_busid="0000:10:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[12-14]" pci_busid="0000:11:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[13-13]" pci_busid="0000:12:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
            </object>
            <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[14-14]" pci_busid="0000:12:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
                <object type="OSDev" name="same_switch" osdev_type="3"/>
              </object>
            </object>
          </object>
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[16-17]" pci_busid="0000:11:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[17-17]" pci_busid="0000:16:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
              <object type="PCIDev" pci_busid="0000:17:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
                <object type="OSDev" name="next_switch" osdev_type="3"/>
              </object>
            </object>
          </object>
        </object>
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[18-18]" pci_busid="0000:10:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:18:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="same_bridge" osdev_type="3"/>
          </object>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[20-20]">
        <object type="PCIDev" pci_busid="0000:20:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="same_socket" osdev_type="3"/>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-81]">
        <object type="PCIDev" pci_busid="0000:80:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="far_socket" osdev_type="3"/>
        </object>
        <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
      </object>
    </object>
  </object>
</topology>
