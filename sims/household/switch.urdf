<?xml version="1.0"?>
<!-- A rocker on a wall that lies towards +x. Its top is pushed in when it is on. -->
<robot name="switch">
  <link name="plate">
    <inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.023 0 0"/><geometry><box size="0.01 0.12 0.16"/></geometry><material name="dark"><color rgba="0.3 0.33 0.38 1"/></material></visual>
  </link>
  <link name="rocker">
    <inertial><mass value="0.1"/><inertia ixx="0.0002" iyy="0.0002" izz="0.0002" ixy="0" ixz="0" iyz="0"/></inertial>
    <collision><geometry><box size="0.016 0.08 0.12"/></geometry></collision>
    <visual><geometry><box size="0.016 0.08 0.12"/></geometry><material name="white"><color rgba="1 1 1 1"/></material></visual>
  </link>
  <joint name="hinge" type="revolute">
    <parent link="plate"/><child link="rocker"/><axis xyz="0 1 0"/>
    <limit lower="-0.25" upper="0.25" effort="1" velocity="100"/>
  </joint>
</robot>
