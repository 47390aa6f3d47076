// Memory of another real rank, which this one has opened.
#pragma once

#include <cstddef>

namespace guard {

// Sends these bytes on, if they have just been written to such memory.
void pass_on_write(const void* destination, size_t size);

// Reports a gap if the source is such memory, since only its owner has the data.
void doubt_read(const void* source);

}  // namespace guard
