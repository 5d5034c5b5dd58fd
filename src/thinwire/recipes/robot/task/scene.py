"""The scene, in metres: an arm with the UR5's published link lengths, a peg, and a block."""

import math

PEG_RADIUS = 0.01
BLOCK_HEIGHT = 0.05
HOLE_DEPTH = 0.04
BLOCK_HALF_SIDE = 0.04

_HOLE_SIDES = 24

_SCENE = """
<mujoco model="peg in hole">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <visual>
    <quality shadowsize="0" offsamples="0" numslices="16" numstacks="8"/>
    <headlight ambient="0.35 0.35 0.35" diffuse="0.15 0.15 0.15" specular="0 0 0"/>
    <map znear="0.005"/>
  </visual>
  <statistic extent="1"/>
  <default>
    <joint armature="0.1"/>
    <geom contype="0" conaffinity="0"/>
    <position kp="200000" kv="1600"/>
    <default class="link">
      <geom type="capsule" size="0.04" rgba="0.78 0.8 0.82 1" group="1"/>
    </default>
    <default class="joint">
      <geom type="cylinder" size="0.055" rgba="0.4 0.62 0.8 1" group="1"/>
    </default>
    <default class="block"><geom type="box" conaffinity="1" material="block"/></default>
  </default>
  <asset>
    <material name="block" specular="0"/>
    <material name="table" specular="0"/>
  </asset>
  <worldbody>
    <light directional="true" dir="0.35 0.25 -1" diffuse="0.6 0.6 0.6" castshadow="false"/>
    <geom name="table" type="plane" size="9 9 9" conaffinity="1" material="table"/>
    <camera name="overview" pos="1 -0.62 0.5" xyaxes="0.74 0.67 0 -0.22 0.24 0.95" fovy="42"/>
    <body name="block" mocap="true">
      {block}
    </body>
    <geom class="joint" size="0.07" fromto="0 0 0 0 0 0.03"/>
    <body pos="0 0 0.089" gravcomp="1">
      <joint name="base" axis="0 0 1"/>
      <geom class="joint" fromto="0 0 -0.06 0 0 0.06"/>
      <body pos="0 0.136 0" gravcomp="1">
        <joint name="shoulder" axis="0 1 0"/>
        <geom class="joint" fromto="0 -0.09 0 0 0.06 0"/>
        <geom class="link" fromto="0 0 0 0 0 0.425"/>
        <body pos="0 -0.12 0.425" gravcomp="1">
          <joint name="elbow" axis="0 1 0"/>
          <geom class="joint" fromto="0 -0.05 0 0 0.17 0"/>
          <geom class="link" size="0.035" fromto="0 0 0 0 0 0.392"/>
          <body pos="0 0 0.392" gravcomp="1">
            <joint name="wrist_1" axis="0 1 0"/>
            <geom class="joint" size="0.04" fromto="0 -0.04 0 0 0.06 0"/>
            <body pos="0 0.093 0" gravcomp="1">
              <joint name="wrist_2" axis="0 0 1"/>
              <geom class="joint" size="0.038" fromto="0 0 -0.04 0 0 0.06"/>
              <body pos="0 0 0.095" gravcomp="1">
                <joint name="wrist_3" axis="0 1 0"/>
                <geom class="joint" size="0.036" fromto="0 -0.04 0 0 0.07 0"/>
                <body name="tool" pos="0 0.082 0" zaxis="0 -1 0" gravcomp="1">
                  <geom class="link" type="cylinder" size="0.02" fromto="0 0 0.015 0 0 -0.02"/>
                  <geom name="peg" type="cylinder" size="{peg}" fromto="0 0 -0.02 0 0 -0.1"
                        contype="1" rgba="0.95 0.75 0.25 1"/>
                  <site name="tip" pos="0 0 -0.1" size="0.001" group="4"/>
                  <camera name="wrist" pos="0 -0.06 -0.01" euler="0.4 0 0" fovy="70"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="base"/>
    <position joint="shoulder"/>
    <position joint="elbow"/>
    <position joint="wrist_1"/>
    <position joint="wrist_2"/>
    <position joint="wrist_3"/>
  </actuator>
</mujoco>
"""


def scene(clearance: float) -> str:
    return _SCENE.format(peg=PEG_RADIUS, block="\n".join(_block(PEG_RADIUS + clearance)))


def _block(radius: float) -> list[str]:
    """MuJoCo collides convex shapes, so the hole is the gap within a ring of boxes."""
    floor, wall = BLOCK_HEIGHT - HOLE_DEPTH, radius * 0.6

    def walls(count: int, inner: float, outer: float) -> list[str]:
        middle, half_length = (inner + outer) / 2, outer * math.tan(math.pi / count)
        return [
            f'<geom class="block" size="{(outer - inner) / 2} {half_length} {BLOCK_HEIGHT / 2}" '
            f'pos="{middle * math.cos(angle)} {middle * math.sin(angle)} {BLOCK_HEIGHT / 2}" '
            f'euler="0 0 {angle}"/>'
            for angle in (2 * math.pi * side / count for side in range(count))
        ]

    # There are no shadows, so a dark floor makes the hole look like one.
    bottom = (
        f'<geom type="cylinder" size="{radius * 1.1}" fromto="0 0 0 0 0 {floor}" conaffinity="1" '
        'rgba="0.05 0.05 0.05 1"/>'
    )
    return [
        *walls(_HOLE_SIDES, radius, radius + wall),
        *walls(4, radius * 1.1, BLOCK_HALF_SIDE),
        bottom,
    ]
