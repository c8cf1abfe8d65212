"""Convert an MJCF file to a kinematic tree. Bodies and named sites become links."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from simyard.sims.arm.geometry.concavity import compute_hull
from simyard.sims.arm.geometry.meshes import sample_sphere_directions
from simyard.sims.arm.importer.mjcf_compiler import (
    PLACEHOLDER_MASS,
    CompiledFile,
    compile_mjcf,
    make_pose,
)
from simyard.sims.arm.importer.mjcf_drives import Coupling, JointActuation, find_couplings
from simyard.sims.arm.importer.shapes import transform_points
from simyard.sims.arm.importer.tree import Geometry, Joint, KinematicTree, Link
from simyard.sims.common.arrays import Array

_JOINT_KINDS = ("floating", "a ball joint", "prismatic", "revolute")  # By mjtJoint
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
# The link between two joints of one body has no mass, which the physics engines do not accept.
_CONNECTOR_MASS = 1e-6
_CONNECTOR_INERTIA = 1e-10
_GEOM = mujoco.mjtGeom


def parse_mjcf(root: Element, path: Path) -> KinematicTree:
    """Return the tree of the file at `path`, whose root element is `root`."""
    return _ModelConverter(compile_mjcf(root, path)).build_tree()


class _ModelConverter:
    def __init__(self, compiled: CompiledFile) -> None:
        self._model = model = compiled.model
        self._geoms = compiled.geoms
        self._notes = list(compiled.notes)
        self._actuation = JointActuation(model)
        self._body_names = [model.body(k).name or f"body:{k}" for k in range(model.nbody)]
        self._joint_names = [model.joint(k).name or f"joint:{k}" for k in range(model.njnt)]
        self._bodies = self._select_bodies()
        self._couplings = find_couplings(model, self._actuation, set(self._bodies))
        keys = [k for k in range(model.nkey) if model.key(k).name.lower() == "home"]
        self._home_qpos = model.key_qpos[keys[0] if keys else 0] if model.nkey else None
        self._links: list[Link] = []
        self._joints: list[Joint] = []

    def build_tree(self) -> KinematicTree:
        model = self._model
        for body in self._bodies:
            self._links.append(self._convert_body(body))
            if body:
                self._attach_body(body)
        for site in np.flatnonzero(np.isin(model.site_bodyid, self._bodies[1:])):
            if name := model.site(site).name:
                name = f"site:{name}" if name in self._body_names else name
                pose = make_pose(model.site_pos[site], model.site_quat[site])
                self._links.append(Link(name, is_compiled=True))
                self._add_fixed_joint(self._body_names[model.site_bodyid[site]], name, pose)
        if springs := [
            self._joint_names[joint]
            for joint in np.flatnonzero(model.jnt_stiffness)
            if joint not in self._couplings and model.jnt_bodyid[joint] in self._bodies
        ]:
            self._notes.append(f"Joint springs are ignored: {', '.join(springs)}.")
        return KinematicTree(self._links, self._joints, self._notes)

    def _select_bodies(self) -> list[int]:
        """Return all but a scene's free and mocap objects: those that have no driven joint."""
        model = self._model
        is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE
        is_driven = np.array(
            [bool(x) or not model.nactuator for x in self._actuation.actuators], bool
        )
        joint_roots = model.body_rootid[model.jnt_bodyid]
        loose_roots = np.union1d(joint_roots[is_free], np.flatnonzero(model.body_mocapid >= 0))
        objects = np.setdiff1d(loose_roots, joint_roots[is_driven & ~is_free])
        if len(objects):
            names = ", ".join(self._body_names[body] for body in objects)
            self._notes.append(f"The scene's free and mocap bodies are ignored: {names}.")
        return [body for body in range(model.nbody) if model.body_rootid[body] not in objects]

    def _convert_body(self, body: int) -> Link:
        model = self._model
        geoms = {k: x for k, x in self._geoms.items() if model.geom_bodyid[k] == body}
        colliding_bodies = model.geom_bodyid[[k for k, x in self._geoms.items() if x.is_collision]]
        # A rigid part of the robot with no collision geoms gets its visual geoms instead.
        uses_visuals = body and not np.any(
            (model.body_weldid[colliding_bodies] == model.body_weldid[body])
            & (model.body_rootid[colliding_bodies] == model.body_rootid[body])
        )
        shapes = [(self._convert_geom(k), source) for k, source in geoms.items()]
        mass = float(model.body_mass[body])
        return Link(
            name=self._body_names[body],
            mass=mass if mass > PLACEHOLDER_MASS * (len(geoms) + 1) else 0.0,
            inertial_pose=make_pose(model.body_ipos[body], model.body_iquat[body]),
            inertia=np.diag(model.body_inertia[body]),
            collisions=tuple(
                shape
                for shape, source in shapes
                if source.is_collision
                or (uses_visuals and (shape.kind != "mesh" or shape.triangles is not None))
            ),
            visuals=tuple(shape for shape, source in shapes if source.is_visual),
            is_compiled=True,
        )

    def _convert_geom(self, geom: int) -> Geometry:
        model = self._model
        pose = make_pose(model.geom_pos[geom], model.geom_quat[geom])
        rgba = model.geom_rgba[geom]
        if model.geom_matid[geom] >= 0 and np.allclose(rgba, _DEFAULT_RGBA):
            rgba = model.mat_rgba[model.geom_matid[geom]]
        color = tuple(rgba.tolist())
        kind = _GEOM(model.geom_type[geom])
        size = model.geom_size[geom]
        if mesh := self._geoms[geom].mesh:
            triangles = None
            if (index := model.geom_dataid[geom]) >= 0:
                # The compiler has moved the vertices to their principal axes of inertia.
                alignment = make_pose(model.mesh_pos[index], model.mesh_quat[index])
                pose = pose @ np.linalg.inv(alignment)
                faces = model.mesh_face[model.mesh_faceadr[index] :][: model.mesh_facenum[index]]
                triangles = transform_points(
                    np.linalg.inv(mesh.pose) @ alignment,
                    model.mesh_vert[model.mesh_vertadr[index] + faces],
                )
            pose = pose @ mesh.pose
            return Geometry("mesh", mesh.scale, mesh.name, pose, color, mesh.path, triangles)
        if kind == _GEOM.mjGEOM_ELLIPSOID:
            hull = compute_hull(size * sample_sphere_directions(100))
            return Geometry("mesh", (1, 1, 1), "", pose, color, None, hull.points[hull.simplices])
        sizes = {
            _GEOM.mjGEOM_SPHERE: ("sphere", size[:1]),
            _GEOM.mjGEOM_CAPSULE: ("capsule", size[:2] * [1, 2]),
            _GEOM.mjGEOM_CYLINDER: ("cylinder", size[:2] * [1, 2]),
        }
        name, dimensions = sizes.get(kind, ("box", 2 * size))
        return Geometry(name, tuple(dimensions.tolist()), "", pose, color)

    def _attach_body(self, body: int) -> None:
        """Add the body's joints in series, with a link between each two."""
        model = self._model
        name = self._body_names[body]
        parent = self._body_names[model.body_parentid[body]]
        pose = make_pose(model.body_pos[body], model.body_quat[body])  # In `parent`
        indices = np.flatnonzero(model.jnt_bodyid == body).tolist()
        for index in indices:
            anchor = make_pose(model.jnt_pos[index], np.eye(4)[0])
            child = name
            if index != indices[-1]:
                child = f"{name}:{index}"
                inertia = _CONNECTOR_INERTIA * np.eye(3)
                self._links.append(Link(child, _CONNECTOR_MASS, inertia=inertia, is_compiled=True))
            elif model.jnt_pos[index].any():
                child = f"{name}:{index}"
                self._links.append(Link(child, is_compiled=True))
            self._joints.append(self._convert_joint(index, parent, child, pose @ anchor))
            parent = child
            pose = np.linalg.inv(anchor)
        if parent != name:
            self._add_fixed_joint(parent, name, pose)

    def _add_fixed_joint(self, parent: str, child: str, origin: Array) -> None:
        self._joints.append(Joint(f"{child}:fixed", "fixed", parent, child, origin))

    def _convert_joint(self, index: int, parent: str, child: str, origin: Array) -> Joint:
        model = self._model
        name = self._joint_names[index]
        kind = _JOINT_KINDS[model.jnt_type[index]]
        if kind not in ("prismatic", "revolute"):
            return Joint(name, kind, parent, child, origin, low=-np.inf, high=np.inf)
        low, high = self._actuation.ranges[index].tolist()
        address = model.jnt_qposadr[index]
        coupling = self._couplings.get(index, Coupling())
        joint = Joint(
            name=name,
            kind="continuous" if kind == "revolute" and np.isinf(high) else kind,
            parent=parent,
            child=child,
            origin=origin,
            axis=model.jnt_axis[index].copy(),
            low=low,
            high=high,
            max_effort=float(self._actuation.efforts[index]),
            damping=float(self._actuation.dampings[index]),
            friction=float(model.dof_frictionloss[model.jnt_dofadr[index]]),
            mimicked_joint=None if coupling.driver is None else self._joint_names[coupling.driver],
            mimic_multiplier=coupling.ratio,
            mimic_offset=coupling.offset,
            is_coupled_nonlinearly=coupling.is_nonlinear,
            armature=float(self._actuation.armatures[index]),
            home_position=None if self._home_qpos is None else float(self._home_qpos[address]),
        )
        # The file's pose is that at the joint's `ref`, and the tree's is that at 0.
        return replace(joint, origin=joint.get_child_pose(-model.qpos0[address]))
