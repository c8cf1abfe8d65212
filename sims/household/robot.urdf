<?xml version="1.0"?>
<!-- The household robot. Its weight is behind the axle, so it rests on the rear caster, and the
     front one is 2 mm clear. The wheels collide as spheres, which touch the floor at one point. -->
<robot name="household">
  <material name="blue"><color rgba="0.12 0.47 0.71 1"/></material>
  <material name="dark"><color rgba="0.16 0.18 0.22 1"/></material>
  <material name="orange"><color rgba="0.94 0.49 0.08 1"/></material>
  <link name="base">
    <inertial><mass value="7"/><inertia ixx="0.12" iyy="0.12" izz="0.08" ixy="0" ixz="0" iyz="0"/></inertial>
    <collision><origin xyz="0 0 0.05"/><geometry><cylinder radius="0.17" length="0.12"/></geometry></collision>
    <visual><origin xyz="0 0 0.05"/><geometry><box size="0.24 0.22 0.12"/></geometry><material name="blue"/></visual>
    <visual><origin xyz="-0.05 0 0.3"/><geometry><box size="0.05 0.05 0.4"/></geometry><material name="blue"/></visual>
  </link>
  <link name="left">
    <inertial><mass value="0.4"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <collision><geometry><sphere radius="0.06"/></geometry></collision>
    <visual><origin rpy="1.5708 0 0"/><geometry><cylinder radius="0.06" length="0.04"/></geometry><material name="dark"/></visual>
  </link>
  <joint name="left" type="continuous"><parent link="base"/><child link="left"/><origin xyz="0 0.14 0"/><axis xyz="0 1 0"/></joint>
  <link name="right">
    <inertial><mass value="0.4"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <collision><geometry><sphere radius="0.06"/></geometry></collision>
    <visual><origin rpy="1.5708 0 0"/><geometry><cylinder radius="0.06" length="0.04"/></geometry><material name="dark"/></visual>
  </link>
  <joint name="right" type="continuous"><parent link="base"/><child link="right"/><origin xyz="0 -0.14 0"/><axis xyz="0 1 0"/></joint>
  <link name="shoulder">
    <inertial><origin xyz="0.11 0 0"/><mass value="0.2"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
    <visual><origin xyz="0.11 0 0"/><geometry><box size="0.24 0.035 0.03"/></geometry><material name="orange"/></visual>
  </link>
  <joint name="shoulder" type="continuous"><parent link="base"/><child link="shoulder"/><origin xyz="-0.05 0 0.49"/><axis xyz="0 -1 0"/></joint>
  <link name="elbow">
    <inertial><origin xyz="0.11 0 0"/><mass value="0.15"/><inertia ixx="0.0007" iyy="0.0007" izz="0.0007" ixy="0" ixz="0" iyz="0"/></inertial>
    <collision><origin xyz="0.22 0 0"/><geometry><sphere radius="0.01"/></geometry></collision>
    <visual><origin xyz="0.11 0 0"/><geometry><box size="0.235 0.02 0.018"/></geometry><material name="orange"/></visual>
  </link>
  <joint name="elbow" type="continuous"><parent link="shoulder"/><child link="elbow"/><origin xyz="0.22 0 0"/><axis xyz="0 -1 0"/></joint>
  <link name="rear">
    <inertial><mass value="4"/><inertia ixx="0.002" iyy="0.002" izz="0.002" ixy="0" ixz="0" iyz="0"/></inertial>
    <collision><geometry><sphere radius="0.02"/></geometry></collision>
    <visual><geometry><box size="0.03 0.03 0.04"/></geometry><material name="dark"/></visual>
  </link>
  <joint name="rear" type="fixed"><parent link="base"/><child link="rear"/><origin xyz="-0.13 0 -0.04"/></joint>
  <link name="front">
    <inertial><mass value="0.1"/><inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/></inertial>
    <collision><geometry><sphere radius="0.02"/></geometry></collision>
    <visual><geometry><box size="0.03 0.03 0.04"/></geometry><material name="dark"/></visual>
  </link>
  <joint name="front" type="fixed"><parent link="base"/><child link="front"/><origin xyz="0.13 0 -0.038"/></joint>
</robot>
