// A row of a table of tile sizes names each size, so one in the wrong place does not compile.
#pragma once

namespace tile_attn {

enum class Dim {};
enum class ValueDim {};
enum class Groups {};
enum class Slabs {};
enum class Keys {};
enum class Queries {};
enum class Step {};
enum class Stages {};
enum class KeyStages {};
enum class ValueStages {};

}  // namespace tile_attn
