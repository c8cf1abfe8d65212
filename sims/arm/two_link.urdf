<?xml version="1.0"?>
<!-- The horizontal two-link arm of Busoniu's ApproxRL toolbox. Each link's inertia about its
     centre is m l^2 / 3, as there, and not a uniform rod's. -->
<robot name="two_link">
  <material name="grey"><color rgba="0.45 0.48 0.53 1"/></material>
  <material name="blue"><color rgba="0.2 0.45 0.8 1"/></material>
  <material name="orange"><color rgba="0.95 0.55 0.15 1"/></material>
  <link name="base">
    <visual>
      <origin xyz="0 0 0.04"/>
      <geometry><cylinder radius="0.05" length="0.08"/></geometry>
      <material name="grey"/>
    </visual>
  </link>
  <link name="upper_arm">
    <inertial>
      <origin xyz="0.2 0 0"/>
      <mass value="1.25"/>
      <inertia ixx="0.001" iyy="0.0666666667" izz="0.0666666667"/>
    </inertial>
    <visual>
      <origin xyz="0.2 0 0" rpy="0 1.5707963268 0"/>
      <geometry><capsule radius="0.025" length="0.4"/></geometry>
      <material name="blue"/>
    </visual>
  </link>
  <link name="forearm">
    <inertial>
      <origin xyz="0.2 0 0"/>
      <mass value="0.8"/>
      <inertia ixx="0.001" iyy="0.0426666667" izz="0.0426666667"/>
    </inertial>
    <visual>
      <origin xyz="0.2 0 0" rpy="0 1.5707963268 0"/>
      <geometry><capsule radius="0.018" length="0.4"/></geometry>
      <material name="orange"/>
    </visual>
  </link>
  <link name="tool"/>
  <joint name="shoulder" type="continuous">
    <parent link="base"/>
    <child link="upper_arm"/>
    <origin xyz="0 0 0.1"/>
    <axis xyz="0 0 1"/>
    <limit effort="1.5" velocity="6.2831853072"/>
    <dynamics damping="0.08"/>
  </joint>
  <joint name="elbow" type="continuous">
    <parent link="upper_arm"/>
    <child link="forearm"/>
    <origin xyz="0.4 0 0.045"/>
    <axis xyz="0 0 1"/>
    <limit effort="1" velocity="6.2831853072"/>
    <dynamics damping="0.02"/>
  </joint>
  <joint name="tip" type="fixed">
    <parent link="forearm"/>
    <child link="tool"/>
    <origin xyz="0.4 0 0"/>
  </joint>
</robot>
