"""Schema of the supported subset of glTF 2.0.

The trimesh loader is not used because it silently skips data that changes a scene: lights, sparse and normalized
accessors, texture transforms, and textures that it cannot open.
"""

from typing import Annotated, Literal

from pydantic import AliasChoices, AliasPath, Field, NonNegativeFloat, NonNegativeInt

from navstress.core.errors import InputError
from navstress.core.records import Vector
from navstress.scenes.importers.file_reader import SchemaModel
from navstress.scenes.importers.settings import MAX_NODES

Index = NonNegativeInt
Vector4 = tuple[float, float, float, float]
ComponentType = Literal[5120, 5121, 5122, 5123, 5125, 5126]
TRIANGLES, STRIP, FAN = 4, 5, 6
CLAMP, MIRROR, REPEAT = 33071, 33648, 10497
NEAREST = 9728


def get_table_entry[T](table: list[T], index: int, kind: str) -> T:
    """Returns `table[index]`, or raises `InputError` that names `kind` if `index` is out of range."""
    if index >= len(table):
        raise InputError(f"it refers to {kind} {index}, which it does not have.")
    return table[index]


def _make_extension_path(extension: str, *keys: str) -> AliasPath:
    return AliasPath("extensions", extension, *keys)


def _make_meshopt_paths(*keys: str) -> AliasChoices:
    return AliasChoices(*(_make_extension_path(f"{prefix}_meshopt_compression", *keys) for prefix in ("EXT", "KHR")))


class Buffer(SchemaModel):
    """Binary data. `uri` is None for the binary chunk of a GLB file. A meshopt fallback buffer is never read."""

    byte_length: NonNegativeInt
    uri: str | None = None
    is_fallback: bool = Field(False, validation_alias=_make_meshopt_paths("fallback"))


class BufferRange(SchemaModel):
    """Byte range of a buffer."""

    buffer: Index
    byte_length: NonNegativeInt
    byte_offset: NonNegativeInt = 0


class MeshoptRange(BufferRange):
    """Compressed bytes that decode to `count` elements of `byte_stride` bytes."""

    byte_stride: Annotated[int, Field(gt=0, le=256)]
    count: NonNegativeInt
    mode: Literal["ATTRIBUTES", "TRIANGLES", "INDICES"]
    filter: Literal["NONE", "OCTAHEDRAL", "QUATERNION", "EXPONENTIAL", "COLOR"] = "NONE"


class BufferView(BufferRange):
    """Bytes of accessors or of an image. A `byte_stride` of 0 means tightly packed."""

    byte_stride: Annotated[int, Field(ge=0, le=252)] = 0
    meshopt: MeshoptRange | None = Field(None, validation_alias=_make_meshopt_paths())


class SparseBufferRange(SchemaModel):
    """Location of the indices or the values of a sparse accessor."""

    buffer_view: Index
    byte_offset: NonNegativeInt = 0
    component_type: Literal[5121, 5123, 5125] = 5125


class Sparse(SchemaModel):
    """Elements that override the base values of an accessor."""

    count: NonNegativeInt
    indices: SparseBufferRange
    values: SparseBufferRange


class Accessor(SchemaModel):
    """Typed array in a buffer view. Without `buffer_view`, its base values are zero."""

    component_type: ComponentType
    count: NonNegativeInt
    type: str
    buffer_view: Index | None = None
    byte_offset: NonNegativeInt = 0
    normalized: bool = False
    sparse: Sparse | None = None


class Image(SchemaModel):
    """Encoded image, stored at a URI or in a buffer view."""

    name: str | None = None
    uri: str | None = None
    buffer_view: Index | None = None


class Sampler(SchemaModel):
    """Texture wrapping and magnification modes, as OpenGL constants."""

    wrap_s: int = REPEAT
    wrap_t: int = REPEAT
    mag_filter: int | None = None

    @property
    def wraps(self) -> tuple[int, int]:
        """Wrapping modes along u and v."""
        return self.wrap_s, self.wrap_t


class Texture(SchemaModel):
    """Image and sampler indices. `webp` is the image of EXT_texture_webp."""

    source: Index | None = None
    sampler: Index | None = None
    webp: Index | None = Field(None, validation_alias=_make_extension_path("EXT_texture_webp", "source"))


class TextureTransform(SchemaModel):
    """UV transform of KHR_texture_transform. `rotation` is in radians."""

    offset: tuple[float, float] = (0, 0)
    rotation: float = 0
    scale: tuple[float, float] = (1, 1)
    tex_coord: Index | None = None


class TextureInfo(SchemaModel):
    """Reference from a material to a texture and a UV set."""

    index: Index
    tex_coord: Index = 0
    transform: TextureTransform = Field(
        TextureTransform(), validation_alias=_make_extension_path("KHR_texture_transform")
    )


class PbrMetallicRoughness(SchemaModel):
    """Base color and metalness of the metallic-roughness model."""

    factor: Vector4 = Field((1, 1, 1, 1), alias="baseColorFactor")
    texture: TextureInfo | None = Field(None, alias="baseColorTexture")
    metallic_factor: float = 1
    metallic_roughness_texture: TextureInfo | None = None


class PbrSpecularGlossiness(SchemaModel):
    """Diffuse and specular colors of KHR_materials_pbrSpecularGlossiness."""

    factor: Vector4 = Field((1, 1, 1, 1), alias="diffuseFactor")
    texture: TextureInfo | None = Field(None, alias="diffuseTexture")
    specular_factor: Vector = (1, 1, 1)
    specular_glossiness_texture: TextureInfo | None = None


class Specular(SchemaModel):
    """Strength and color of a dielectric's specular reflection, from KHR_materials_specular."""

    specular_factor: float = 1
    specular_texture: TextureInfo | None = None
    specular_color_factor: Vector = (1, 1, 1)
    specular_color_texture: TextureInfo | None = None


class Sheen(SchemaModel):
    """Fiber layer of KHR_materials_sheen."""

    sheen_color_factor: Vector = (0, 0, 0)
    sheen_color_texture: TextureInfo | None = None
    sheen_roughness_factor: float = 0


class Transmission(SchemaModel):
    """Fraction of the light that passes through a dielectric, from KHR_materials_transmission."""

    transmission_factor: float = 0
    transmission_texture: TextureInfo | None = None


class Material(SchemaModel):
    """Color, emission, transparency and sidedness of a material."""

    metallic: PbrMetallicRoughness = Field(PbrMetallicRoughness(), alias="pbrMetallicRoughness")
    glossy: PbrSpecularGlossiness | None = Field(
        None, validation_alias=_make_extension_path("KHR_materials_pbrSpecularGlossiness")
    )
    specular: Specular = Field(Specular(), validation_alias=_make_extension_path("KHR_materials_specular"))
    ior: NonNegativeFloat = Field(1.5, validation_alias=_make_extension_path("KHR_materials_ior", "ior"))
    sheen: Sheen = Field(Sheen(), validation_alias=_make_extension_path("KHR_materials_sheen"))
    transmission: Transmission = Field(
        Transmission(), validation_alias=_make_extension_path("KHR_materials_transmission")
    )
    emissive_factor: Vector = (0, 0, 0)
    emissive_texture: TextureInfo | None = None
    strength: NonNegativeFloat = Field(
        1, validation_alias=_make_extension_path("KHR_materials_emissive_strength", "emissiveStrength")
    )
    unlit: dict | None = Field(None, validation_alias=_make_extension_path("KHR_materials_unlit"))
    alpha_mode: Literal["OPAQUE", "MASK", "BLEND"] = "OPAQUE"
    alpha_cutoff: float = 0.5
    double_sided: bool = False

    @property
    def base(self) -> PbrMetallicRoughness | PbrSpecularGlossiness:
        """The model that holds the base color and alpha."""
        return self.glossy or self.metallic


class DracoStream(SchemaModel):
    """Compressed geometry of a primitive. `attributes` holds the ID of each attribute in the stream."""

    buffer_view: Index
    attributes: dict[str, Index]


class Primitive(SchemaModel):
    """Geometry with one material. `attributes` and `indices` hold accessor indices."""

    attributes: dict[str, Index]
    indices: Index | None = None
    material: Index | None = None
    mode: int = TRIANGLES
    draco: DracoStream | None = Field(None, validation_alias=_make_extension_path("KHR_draco_mesh_compression"))


class Mesh(SchemaModel):
    """Named list of primitives."""

    name: str | None = None
    primitives: list[Primitive] = Field([])


class Node(SchemaModel):
    """Scene graph node. `copies` holds the accessor indices of EXT_mesh_gpu_instancing."""

    name: str | None = None
    children: list[Index] = Field([])
    mesh: Index | None = None
    matrix: Annotated[list[float], Field(min_length=16, max_length=16)] | None = None
    translation: Vector = (0, 0, 0)
    rotation: Vector4 = (0, 0, 0, 1)
    scale: Vector = (1, 1, 1)
    light: Index | None = Field(None, validation_alias=_make_extension_path("KHR_lights_punctual", "light"))
    copies: dict[str, Index] = Field({}, validation_alias=_make_extension_path("EXT_mesh_gpu_instancing", "attributes"))
    visible: bool = Field(True, validation_alias=_make_extension_path("KHR_node_visibility", "visible"))


class SpotLightCone(SchemaModel):
    """Cone half-angles of a spot light, in radians."""

    inner_cone_angle: float = 0
    outer_cone_angle: float = 0.7853981633974483


class Light(SchemaModel):
    """Light of KHR_lights_punctual. `intensity` is in candela, or in lux for a directional light."""

    type: Literal["point", "spot", "directional"]
    name: str | None = None
    color: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (1, 1, 1)
    intensity: Annotated[float, Field(ge=0, le=1e15)] = 1
    spot: SpotLightCone = SpotLightCone()


class Scene(SchemaModel):
    """Indices of the root nodes of a scene."""

    nodes: list[Index] = Field([])


class Gltf(SchemaModel):
    """Top-level glTF object."""

    version: str = Field(validation_alias=AliasPath("asset", "version"), pattern=r"^2\.")
    extensions_required: list[str] = Field([])
    scene: Index = 0
    scenes: list[Scene] = Field([])
    nodes: list[Node] = Field([], max_length=MAX_NODES)
    meshes: list[Mesh] = Field([])
    materials: list[Material] = Field([])
    textures: list[Texture] = Field([])
    samplers: list[Sampler] = Field([])
    images: list[Image] = Field([])
    accessors: list[Accessor] = Field([])
    buffer_views: list[BufferView] = Field([])
    buffers: list[Buffer] = Field([], max_length=MAX_NODES)
    lights: list[Light] = Field([], validation_alias=_make_extension_path("KHR_lights_punctual", "lights"))
